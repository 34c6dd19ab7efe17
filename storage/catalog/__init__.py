"""The SQL catalog: its tables, its two databases, and the questions that it answers."""
