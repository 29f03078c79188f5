"""Functions as data: capturing one as a program, replaying it, and running code without leaving a mark."""
