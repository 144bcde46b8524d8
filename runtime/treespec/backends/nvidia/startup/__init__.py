"""What comes before a GPU's first pass: finding the card, building an engine, checking it, and stepping down."""
