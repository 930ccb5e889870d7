"""From files to records and tables. Nothing here knows a task."""
