"""Times a job's launches on each device, by size and by class, and the whole job under each selector."""
