"""Private: the U-Net that repairs undersampled MRI slices."""
