"""Files to dialogues, and their splits."""
