"""The ready-made loop, which stands above all kinds of model and loader."""
