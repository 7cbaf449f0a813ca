"""What one client does with a model: tasks, trainers and inference. Nothing here knows of Flower."""
