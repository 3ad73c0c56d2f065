"""From files on disk to checked scans."""
