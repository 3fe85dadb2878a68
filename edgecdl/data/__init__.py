"""Listings, decoded sets of images, their duplicates, and what is held out of them."""
