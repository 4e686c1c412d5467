"""A seeded campaign of jobs and faults on the throwaway cluster. `make soak` runs it."""
