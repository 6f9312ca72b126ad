@echo off
rem Double-click this: it sets up on first use, and opens the page. After an error, the window stays to show it.
call "%~dp0dinov2-win.bat" app %*
if "%errorlevel%"=="0" exit /b 0
set STATUS=%errorlevel%
pause
exit /b %STATUS%
