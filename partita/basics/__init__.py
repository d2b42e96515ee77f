"""What every package needs: errors, progress, and reading and writing what people type and see."""
