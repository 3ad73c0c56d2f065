"""`nodule-cad review`: a page on this machine to look at results and correct them."""
