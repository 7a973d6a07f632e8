"""The machine that the code runs on: its folders, its files and what is installed."""
