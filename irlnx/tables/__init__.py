"""Reading users' tabular data: files and DataFrames, the labels in them, and rows of decisions."""
