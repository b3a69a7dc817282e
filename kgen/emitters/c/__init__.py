"""C for each instruction set, from one set of skeletons."""
