"""What any long job needs: safe files, ranks, devices and progress."""
