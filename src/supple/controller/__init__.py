"""The live driver of the core: it stores each decision, then has agents carry it out."""
