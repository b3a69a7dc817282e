"""Legal candidates, cost models, launch grids and workspace sizes."""
