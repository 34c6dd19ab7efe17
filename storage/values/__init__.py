"""Values: their files, and a mapped base with the rows changed since."""
