"""Everything that writes to a model. docs/architecture.md has the order of its locks."""
