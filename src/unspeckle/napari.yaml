name: unspeckle
display_name: unspeckle
contributions:
  commands:
    - id: unspeckle.read
      title: Read phase maps
      python_name: unspeckle.visualization.viewer.layers:get_reader
    - id: unspeckle.panel
      title: De-noise and inspect
      python_name: unspeckle.visualization.viewer.panel:Panel
  readers:
    - command: unspeckle.read
      accepts_directories: true
      filename_patterns:
        ["*.png", "*.bmp", "*.tif", "*.tiff", "*.npy", "*.npz", "*.mat", "*.h5", "*.hdf5", "*.nc",
         "*.zarr", "*.csv", "*.txt", "*.cih", "*.cihx", "*.mraw"]
  widgets:
    - command: unspeckle.panel
      display_name: De-noise and inspect
