"""From outlines to measurements, Lung-RADS categories and follow-up."""
