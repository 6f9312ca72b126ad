@echo off
rem k-NN: --weights RUN --train-data DIR --val-data DIR --output-dir DIR
"%~dp0dinov2-win.bat" evaluate knn %*
