"""The plain data types and small algorithms that the other packages share."""
