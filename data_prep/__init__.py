"""Reading and checking scans, geometry, annotations, training patches and phantoms."""
