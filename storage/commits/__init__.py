"""Everything that writes to a model.

Locks are taken in this order, and each wait has a deadline:

1. `import-MODEL`, for the whole of an import;
2. `model-MODEL`, for a `Turn`;
3. SQLite's one lock for writing, for a transaction.

The locks `files-LEASE`, `rewrite-VARIABLE` and `readers` stand outside it. They are only tried, or
held by a clean-up for one statement.
"""
