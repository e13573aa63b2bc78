"""Reading a program that was compiled for a GPU, and modelling the time that it takes."""
