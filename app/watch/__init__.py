"""Find the models that a server was given, and keep their versions in step with their folders."""
