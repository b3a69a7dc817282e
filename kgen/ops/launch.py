"""The settings that a spec's `launch` may narrow, by target."""

LAUNCH_SETTINGS: dict[str, tuple[str, ...]] = {
    "c": ("block_m", "block_k", "threads"),
    "cuda": ("tile_m", "tile_n", "stages", "split"),
}
