"""Making sense of what a file holds: its layout, its numbers, and which columns are features."""
