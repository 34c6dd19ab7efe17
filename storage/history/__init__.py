"""Reading history: a revision as a Source, and what changed between revisions."""
