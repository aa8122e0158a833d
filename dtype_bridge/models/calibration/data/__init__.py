"""From text, chats, images and audio, as people have them, to a model's inputs."""
