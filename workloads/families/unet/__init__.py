"""The U-Net that repairs undersampled MRI slices."""
