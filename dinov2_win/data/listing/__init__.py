"""Which files a folder or an archive holds, and which of them are images. `manifest` decides what they mean."""
