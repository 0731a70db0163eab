"""What each class stores, in files and in pickles, and how older states are brought up to date."""
