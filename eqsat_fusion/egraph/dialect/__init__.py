"""The op table as egglog's tables: its schema, and graphs as rows."""
