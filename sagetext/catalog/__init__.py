"""What AWS offers: instance types, prices, regions, and what each backend can do."""
