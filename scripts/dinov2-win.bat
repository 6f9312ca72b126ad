@echo off
rem Runs any command in the project's environment, setting it up on first use: dinov2-win.bat doctor
setlocal DisableDelayedExpansion
if not defined DINOV2_WIN_PYTHON goto search
set PYTHON="%DINOV2_WIN_PYTHON:"=%"
goto run

:search
rem Each candidate is tried for real, since "python" may be the Store's stub, too old or 32-bit.
set CHECK=-c "import sys; sys.exit(sys.version_info < (3, 11) or sys.maxsize < 2**32)"
set PYTHON=python
call python %CHECK% >nul 2>nul
if "%errorlevel%"=="0" goto run
set PYTHON=py -3
call py -3 %CHECK% >nul 2>nul
if "%errorlevel%"=="0" goto run
echo Error: 64-bit Python 3.11 or newer was not found. Install it from python.org, or set DINOV2_WIN_PYTHON. 1>&2
exit /b 2

:run
%PYTHON% "%~dp0bootstrap.py" %*
exit /b %errorlevel%
