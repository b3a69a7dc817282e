import samples


def test_the_samples_are_what_the_emitters_write():
    kept = {path.name: path.read_text(encoding="utf-8") for path in samples.FOLDER.iterdir()}
    current = samples.samples()
    stale = sorted(name for name in kept | current if kept.get(name) != current.get(name))
    assert not stale, "run `make samples`, and commit what it changes"
