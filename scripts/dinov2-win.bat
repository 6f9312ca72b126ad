@echo off
rem Runs any command in the project's environment, setting it up on first use: dinov2-win.bat doctor
setlocal DisableDelayedExpansion
if not defined DINOV2_WIN_PYTHON goto search
set PYTHON="%DINOV2_WIN_PYTHON:"=%"
goto run

:search
set PYTHON=
rem Asking py for a version must not download it.
set PYTHON_MANAGER_AUTOMATIC_INSTALL=false
rem First come the Pythons for which triton-windows exists, which torch.compile needs. Then any newer one will do.
for %%P in ("python" "py -3.14" "py -3.13" "py -3.12" "py -3.11") do if not defined PYTHON call :try %%P 14
for %%P in ("python" "py -3") do if not defined PYTHON call :try %%P 99
if defined PYTHON goto run
echo Error: 64-bit Python 3.11 or newer was not found. Install it from python.org, or set DINOV2_WIN_PYTHON. 1>&2
exit /b 2

:try
rem Takes the first argument if it is Python 3.11 or newer, up to the minor version in the second.
rem Each candidate is tried for real, since "python" may be the Store's stub, too old or 32-bit.
call %~1 -c "import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, %2) or sys.maxsize < 2**32)" >nul 2>nul
if "%errorlevel%"=="0" set PYTHON=%~1
exit /b 0

:run
%PYTHON% "%~dp0bootstrap.py" %*
exit /b %errorlevel%
