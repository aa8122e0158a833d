"""What has nothing to do with low precision: files, names, progress bars and ranks."""
