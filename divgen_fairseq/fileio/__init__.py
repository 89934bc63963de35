"""Reading and writing files, independent of their meaning."""
