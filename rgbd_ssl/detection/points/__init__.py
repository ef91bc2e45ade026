"""The point-based detection head: cells vote for 3D boxes, and each box is refined from the points in its region."""
