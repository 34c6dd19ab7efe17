"""Looking after a store: new bases, clean-up, checks and backups."""
