"""The tasks that read one text and write another."""
