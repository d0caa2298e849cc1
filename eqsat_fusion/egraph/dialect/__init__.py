"""The op table as egglog's tables: graphs go in, and e-classes come out."""
