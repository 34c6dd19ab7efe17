"""A graph's lookup tables, versioned with its variables.

A static table is what its graph fills it with, plus the edits in hidden variables, which the first
change creates. A mutable or dense table is kept in the two variables that its checkpoint has.
Either way a change is only a change of variables, so history, branches and feeds carry it.
"""
