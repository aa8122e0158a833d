"""One module for each library that is served. Each imports its library."""
