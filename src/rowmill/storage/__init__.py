"""What rowmill keeps on disk, and how it gets there safely."""
