"""Choosing a framework and a device, asking about them, and seeding them."""
