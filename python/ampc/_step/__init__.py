"""`compile_step`: a whole training step, as one program or in pieces."""
