@echo off
rem Runs the tests. Arguments go to pytest.
"%~dp0dinov2-win.bat" test %*
