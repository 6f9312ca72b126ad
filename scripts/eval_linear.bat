@echo off
rem The linear probe: --weights RUN --train-data DIR --val-data DIR --output-dir DIR [--quick]
"%~dp0dinov2-win.bat" evaluate linear %*
