"""Reference nodules from tables, label volumes and LIDC XML."""
